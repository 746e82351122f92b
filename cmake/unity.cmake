option(HALFBYTE_UNITY "Compile each folder as one unit: a faster first build, a slower one after an edit" ON)

# A folder's sources use the same templates, which one unit instantiates once. So the names in their anonymous
# namespaces must not clash.
function(halfbyte_unite_folders target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${HALFBYTE_UNITY} UNITY_BUILD_MODE GROUP)
  foreach(source IN LISTS ARGN)
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(GET folder FILENAME name)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${name})
  endforeach()
endfunction()
