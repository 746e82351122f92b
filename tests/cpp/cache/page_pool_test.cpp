#include "cache/page_pool.h"

#include <gtest/gtest.h>

#include <stdexcept>

namespace halfbyte::test {
namespace {

std::array<Token, kPageTokens> page_of(Token token) {
  std::array<Token, kPageTokens> tokens{};
  tokens.back() = token;
  return tokens;
}

TEST(PagePoolTest, APageIsFreeOnceItsLastHolderLetsGo) {
  PagePool pool(1);
  const Page page = pool.acquire();
  pool.share(page);
  pool.release(page);
  EXPECT_THROW(pool.acquire(), std::logic_error);
  pool.release(page);
  EXPECT_EQ(pool.available(), 1);
  EXPECT_THROW(pool.release(page), std::logic_error);
}

TEST(PagePoolTest, FindsAPageOnlyAfterItsOwnPrefix) {
  PagePool pool(2);
  const PrefixId first = pool.remember(pool.acquire(), 0, page_of(1));
  const Page second = pool.acquire();
  pool.remember(second, first, page_of(2));
  EXPECT_EQ(pool.find(first, page_of(2)).value_or(PagePool::Hit{-1, 0}).page, second);
  EXPECT_FALSE(pool.find(0, page_of(2)));
  EXPECT_FALSE(pool.find(first, page_of(1)));
}

TEST(PagePoolTest, UsesEmptyPagesFirstAndThenTheLeastRecentlyUsed) {
  PagePool pool(3);
  const Page a = pool.acquire();
  const Page b = pool.acquire();
  pool.remember(a, 0, page_of(1));
  pool.remember(b, 0, page_of(2));
  pool.release(a);
  pool.release(b);
  pool.share(a);
  pool.release(a);
  pool.acquire();
  EXPECT_TRUE(pool.find(0, page_of(2)));
  EXPECT_EQ(pool.acquire(), b);
  EXPECT_FALSE(pool.find(0, page_of(2)));
  EXPECT_TRUE(pool.find(0, page_of(1)));
}

TEST(PagePoolTest, ForgetsHeldAndIdlePagesAlike) {
  PagePool pool(2);
  const Page held = pool.acquire();
  const Page idle = pool.acquire();
  pool.remember(held, 0, page_of(1));
  pool.remember(idle, 0, page_of(2));
  pool.release(idle);
  pool.forget_all();
  EXPECT_FALSE(pool.find(0, page_of(1)) || pool.find(0, page_of(2)));
  pool.release(held);
  EXPECT_NE(pool.acquire(), pool.acquire());
  EXPECT_EQ(pool.available(), 0);
}

}  // namespace
}  // namespace halfbyte::test
